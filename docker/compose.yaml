# From the repository's root, as the user who is to own the keys:
#   veilmul-server init docker/config --host gpu.example.com
#   mkdir -p docker/models
#   RUN_AS="$(id -u):$(id -g)" docker compose -f docker/compose.yaml --profile cuda up
name: veilmul

x-server: &server
  user: "${RUN_AS:?set RUN_AS to the uid:gid that owns docker/config}"
  init: true
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped
  stop_grace_period: 30s # more than drain_seconds
  ports:
    - "7443:7443"
    - "127.0.0.1:9464:9464"
  volumes:
    # The folder, not its files: `token add` replaces the tenants file.
    - ./config:/etc/veilmul:ro
    - ./models:/models:ro
    # Not a tmpfs: uploads spill here, and Triton loads compiled code from here, which noexec bars.
    - scratch:/scratch

services:
  cpu:
    <<: *server
    profiles: [cpu]
    image: veilmul:cpu
    build: { context: .., dockerfile: docker/Dockerfile, target: cpu }

  cuda:
    <<: *server
    profiles: [cuda]
    image: veilmul:cuda
    build: { context: .., dockerfile: docker/Dockerfile, target: cuda }
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: 1, capabilities: [gpu] }

volumes:
  scratch:
