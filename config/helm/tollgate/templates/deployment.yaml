apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "tollgate.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.replicas }}
  selector:
    matchLabels: {{- include "tollgate.labels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "tollgate.labels" . | nindent 8 }}
      annotations:
        # A new config replaces the pods, since some keys are read only at the start.
        checksum/config: {{ include "tollgate.config" . | sha256sum | quote }}
        {{- with .Values.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      {{- with .Values.serviceAccountName }}
      serviceAccountName: {{ . }}
      {{- end }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets: {{- toYaml . | nindent 8 }}
      {{- end }}
      automountServiceAccountToken: false
      enableServiceLinks: false
      # The pause, 25 seconds for open requests, and time to write their records.
      terminationGracePeriodSeconds: {{ add .Values.preStopSeconds 35 }}
      securityContext:
        runAsNonRoot: true
        fsGroup: 65532
        seccompProfile: { type: RuntimeDefault }
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "tollgate.labels" . | nindent 14 }}
      containers:
        - name: tollgate
          image: "{{ required "image.repository is required" .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          envFrom:
            - secretRef: { name: {{ .Values.keysSecret | quote }} }
          ports:
            - { name: proxy, containerPort: 8899 }
            - { name: admin, containerPort: 8900 }
          # An upgrade may migrate a large database first.
          startupProbe:
            httpGet: { path: /healthz, port: admin }
            periodSeconds: 2
            failureThreshold: 300
          readinessProbe:
            httpGet: { path: /readyz, port: admin }
            periodSeconds: 2
          livenessProbe:
            httpGet: { path: /healthz, port: admin }
          lifecycle:
            preStop:
              sleep: { seconds: {{ .Values.preStopSeconds }} }
          resources: {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: config, mountPath: /etc/tollgate, readOnly: true }
            - { name: scratch, mountPath: /var/lib/tollgate }
      volumes:
        - name: config
          projected:
            sources:
              - configMap: { name: {{ .Release.Name | quote }} }
              - secret: { name: {{ .Values.tlsSecret | quote }} }
        - name: scratch
          emptyDir: {}
