# One run of an agent. docs/containers.md says how to make the secret `agent-run`.
apiVersion: batch/v1
kind: Job
metadata:
  name: agent
spec:
  template:
    metadata:
      labels: { tollgate: agent }
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      enableServiceLinks: false
      hostAliases:
        - { ip: 10.96.0.99, hostnames: [tollgate] }
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: agent
          image: registry.example.com/agent:1
          command: [sh, -c, ". /run/tollgate/env && exec python agent.py"]
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: run, mountPath: /run/tollgate, readOnly: true }
      volumes:
        - name: run
          secret: { secretName: agent-run }
