# A policy applies to a whole pod, so this is also what the agent can reach directly: DNS, and HTTPS outside.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: agent-with-tollgate
spec:
  podSelector:
    matchLabels: { app: agent-with-tollgate }
  policyTypes: [Ingress, Egress]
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
