image:
  # Where you pushed the image. Required.
  repository: ""
  # The chart's appVersion, unless set.
  tag: ""
  pullSecrets: []

replicas: 2

# Tollgate's config, as TOML: --set-file config=gateway.toml. The chart adds the listeners and the store, and what is
# set here wins. With no presets or rules, everything is denied.
config: ""

# A secret of variables: DATABASE_URL, TOLLGATE_STORE_KEY and the real keys.
keysSecret: tollgate-keys
# A secret with the admin listener's tls.crt and tls.key. Its files are put beside the config.
tlsSecret: tollgate-tls

service:
  # Agents get no DNS, so the proxy has a fixed address. Take a free one from your cluster's service range.
  clusterIP: 10.96.0.99

resources:
  requests: { cpu: 500m, memory: 512Mi }
  # A replica divides this among its runs.
  limits: { memory: 1Gi }

# How long a replica goes on serving before it is told to stop, so that load balancers let go of it first.
preStopSeconds: 10

# For a cloud identity, such as one that signs calls to Bedrock.
serviceAccountName: ""
podAnnotations: {}

# Each list holds a NetworkPolicy's peers, or for `egress` its rules.
networkPolicy:
  # Who reaches the proxy, besides this namespace's pods with the label `tollgate: agent`.
  proxyFrom: []
  # Who reaches the admin listener. Give this label to the namespaces of your ingress controller and of Prometheus.
  adminFrom:
    - namespaceSelector:
        matchLabels: { tollgate: admin }
  # What the gateway reaches, besides DNS and port 443 of public addresses. Change this to where your PostgreSQL is.
  egress:
    - to:
        - podSelector:
            matchLabels: { app: postgres }
      ports:
        - { protocol: TCP, port: 5432 }
