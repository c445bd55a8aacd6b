# One run of an agent, in the namespace of the chart in config/helm/tollgate.
#
# tollgate runs create --budget 2 --dir run --mount-path /run/tollgate
# kubectl create secret generic agent-run --from-file=run
apiVersion: batch/v1
kind: Job
metadata:
  name: agent
spec:
  template:
    metadata:
      # The chart's network policy confines the pods that have this label.
      labels: { tollgate: agent }
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: agent
          image: registry.example.com/agent:1
          command: [sh, -c, "set -a && . /run/tollgate/env && exec python agent.py"]
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: run, mountPath: /run/tollgate, readOnly: true }
      volumes:
        - name: run
          secret: { secretName: agent-run }
