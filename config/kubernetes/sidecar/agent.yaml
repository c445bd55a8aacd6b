# Containers in one pod share a network. This agent never sees a real key, but it can connect wherever Tollgate
# can, without going through it. For an agent that may be hostile, use the chart in config/helm.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: agent
spec:
  serviceName: agent
  selector:
    matchLabels: { app: agent-with-tollgate }
  template:
    metadata:
      labels: { app: agent-with-tollgate }
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 65532
        seccompProfile: { type: RuntimeDefault }
      initContainers:
        # A native sidecar (Kubernetes 1.29 or later): the agent starts once the startup probe has passed.
        - name: tollgate
          image: tollgate
          restartPolicy: Always
          args: [serve, --sidecar, /run/tollgate]
          envFrom:
            - secretRef: { name: tollgate-keys }
          startupProbe:
            httpGet: { path: /readyz, port: 8900 }
            periodSeconds: 1
            failureThreshold: 60
          readinessProbe:
            httpGet: { path: /readyz, port: 8900 }
          livenessProbe:
            httpGet: { path: /healthz, port: 8900 }
          resources:
            requests: { cpu: 100m, memory: 128Mi }
            limits: { memory: 1Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: config, mountPath: /etc/tollgate, readOnly: true }
            - { name: state, mountPath: /var/lib/tollgate }
            - { name: run, mountPath: /run/tollgate }
      containers:
        - name: agent
          image: agent
          command: [sh, -c, "set -a && . /run/tollgate/env && exec python agent.py"]
          securityContext:
            runAsUser: 1000
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: run, mountPath: /run/tollgate, readOnly: true }
      volumes:
        - name: config
          configMap: { name: tollgate-sidecar }
        - name: run
          emptyDir: {}
  # The state outlives the pod, or each new pod would bring a new budget.
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 1Gi }
