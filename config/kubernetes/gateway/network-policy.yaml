# These bind only where the cluster's network plugin enforces policies.

# An agent reaches the proxy's port and nothing else. It gets no DNS either, since a query can carry data out.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: tollgate-agents
spec:
  podSelector:
    matchLabels: { tollgate: agent }
  policyTypes: [Ingress, Egress]
  egress:
    - to:
        - podSelector:
            matchLabels: { tollgate: gateway }
      ports:
        - { protocol: TCP, port: 8899 }
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: tollgate-gateway
spec:
  podSelector:
    matchLabels: { tollgate: gateway }
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - podSelector:
            matchLabels: { tollgate: agent }
      ports:
        - { protocol: TCP, port: 8899 }
    # Give this label to the namespaces of your ingress controller and of Prometheus.
    - from:
        - namespaceSelector:
            matchLabels: { tollgate: admin }
      ports:
        - { protocol: TCP, port: 8900 }
  egress:
    - to:
        - namespaceSelector:
            matchLabels: { kubernetes.io/metadata.name: kube-system }
          podSelector:
            matchLabels: { k8s-app: kube-dns }
      ports:
        - { protocol: UDP, port: 53 }
        - { protocol: TCP, port: 53 }
    - to:
        - ipBlock:
            cidr: 0.0.0.0/0
            except: [10.0.0.0/8, 100.64.0.0/10, 169.254.0.0/16, 172.16.0.0/12, 192.168.0.0/16]
      ports:
        - { protocol: TCP, port: 443 }
    # Change this to where your PostgreSQL is.
    - to:
        - podSelector:
            matchLabels: { app: postgres }
      ports:
        - { protocol: TCP, port: 5432 }
