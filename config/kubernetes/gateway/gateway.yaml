apiVersion: apps/v1
kind: Deployment
metadata:
  name: tollgate
spec:
  replicas: 2
  selector:
    matchLabels: { tollgate: gateway }
  template:
    metadata:
      labels: { tollgate: gateway }
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 65532
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: tollgate
          image: tollgate
          envFrom:
            - secretRef: { name: tollgate-keys }
          ports:
            - { name: proxy, containerPort: 8899 }
            - { name: admin, containerPort: 8900 }
          readinessProbe:
            httpGet: { path: /readyz, port: admin }
            periodSeconds: 2
          livenessProbe:
            httpGet: { path: /healthz, port: admin }
            initialDelaySeconds: 30
          resources:
            requests: { cpu: 500m, memory: 512Mi }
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
              - configMap: { name: tollgate-gateway }
              - secret: { name: tollgate-tls }
        - name: scratch
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: tollgate
spec:
  # Agents have no DNS, so the address is fixed. Take one from your cluster's service range, here and in agent.yaml.
  clusterIP: 10.96.0.99
  selector: { tollgate: gateway }
  ports:
    - { name: proxy, port: 8899 }
    - { name: admin, port: 8900 }
