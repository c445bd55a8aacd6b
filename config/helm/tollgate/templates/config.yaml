apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "tollgate.labels" . | nindent 4 }}
data:
  config.toml: {{ include "tollgate.config" . | quote }}
