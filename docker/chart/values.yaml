# Required: an image built from docker/Dockerfile, in a registry of yours.
image: ""
imagePullSecrets: []

# Required: a Secret that holds the folder which `veilmul-server init` made.
configSecret: ""

# A PersistentVolumeClaim of model bundles, mounted read-only at /models.
modelsClaim: ""

# 1 for the CUDA image, 0 for the CPU image. A replica uses one GPU.
gpus: 1
cpu: "4"
memoryGiB: 32
# For uploads that memory has no room for.
diskGiB: 100
drainSeconds: 25

# Any other settings, by their names in docs/operations.md, such as `queue_limit: 64`.
settings: {}

# Used only without autoscaling.
replicas: 1

autoscaling:
  enabled: false
  minReplicas: 1
  maxReplicas: 4
  # Waiting chunks a replica. Needs veilmul_queue_depth in the custom metrics API. 0 for off.
  queueDepth: 4
  # Also scale on this percentage of `cpu`, which needs only the metrics server. 0 for off.
  cpuPercent: 80

service:
  type: ClusterIP
  port: 7443

nodeSelector: {}
tolerations: []
