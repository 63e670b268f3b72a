apiVersion: v1
kind: Service
metadata:
  {{- include "veilmul.metadata" . | nindent 2 }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "veilmul.selector" . | nindent 4 }}
  ports:
    - { name: grpc, port: {{ .Values.service.port }}, targetPort: grpc }
