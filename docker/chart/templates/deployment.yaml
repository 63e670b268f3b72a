{{- /* The server sees the node's memory, not its own limit, so its budgets are set from that. */}}
{{- $memoryMiB := mul .Values.memoryGiB 1024 }}
{{- $settings := dict
  "host_memory" (printf "%dMiB" (div $memoryMiB 4))
  "disk_space" (printf "%dGiB" (int .Values.diskGiB))
  "drain_seconds" .Values.drainSeconds }}
{{- if not .Values.gpus }}
{{- $_ := set $settings "device_memory" (printf "%dMiB" (div $memoryMiB 2)) }}
{{- end -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "veilmul.metadata" . | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  selector:
    matchLabels:
      {{- include "veilmul.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "veilmul.selector" . | nindent 8 }}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # they would be VEILMUL_* variables
      terminationGracePeriodSeconds: {{ add .Values.drainSeconds 5 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      containers:
        - name: server
          image: {{ required "set image to one built from docker/Dockerfile" .Values.image | quote }}
          env:
            {{- range $name, $value := mergeOverwrite $settings .Values.settings }}
            - name: VEILMUL_{{ upper $name }}
              {{- /* As JSON, or a large number would be written as 1e+06. */}}
              value: {{ kindIs "string" $value | ternary $value (toJson $value) | quote }}
            {{- end }}
          ports:
            - { name: grpc, containerPort: 7443 }
            - { name: health, containerPort: 7444 }
            - { name: metrics, containerPort: 9464 }
          startupProbe: # reading large bundles takes minutes
            grpc: { port: 7444 }
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 120
          readinessProbe:
            grpc: { port: 7444 }
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            grpc: { port: 7444 }
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
          resources:
            requests:
              cpu: {{ .Values.cpu | quote }}
              memory: {{ $memoryMiB }}Mi
              ephemeral-storage: {{ add .Values.diskGiB 1 }}Gi
              {{- with .Values.gpus }}
              nvidia.com/gpu: {{ . | quote }}
              {{- end }}
            limits:
              memory: {{ $memoryMiB }}Mi
              {{- with .Values.gpus }}
              nvidia.com/gpu: {{ . | quote }}
              {{- end }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: config, mountPath: /etc/veilmul, readOnly: true }
            - { name: scratch, mountPath: /scratch }
            {{- if .Values.modelsClaim }}
            - { name: models, mountPath: /models, readOnly: true }
            {{- end }}
      volumes:
        - name: config
          secret:
            secretName: {{ required "set configSecret to a Secret of the files that `veilmul-server init` made" .Values.configSecret | quote }}
            defaultMode: 0440
        - name: scratch # spilled uploads, and the code that Numba and Triton compile
          emptyDir: {}
        {{- with .Values.modelsClaim }}
        - name: models
          persistentVolumeClaim: { claimName: {{ quote . }}, readOnly: true }
        {{- end }}
