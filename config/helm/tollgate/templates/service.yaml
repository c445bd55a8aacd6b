apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "tollgate.labels" . | nindent 4 }}
spec:
  clusterIP: {{ .Values.service.clusterIP }}
  selector: {{- include "tollgate.labels" . | nindent 4 }}
  ports:
    - { name: proxy, port: 8899 }
    - { name: admin, port: 8900 }
