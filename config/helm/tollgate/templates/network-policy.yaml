# An agent reaches the proxy's port and nothing else. It gets no DNS either, since a query can carry data out.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}-agents
  labels: {{- include "tollgate.labels" . | nindent 4 }}
  annotations:
    # Else an uninstall would set the agents that still run free.
    helm.sh/resource-policy: keep
spec:
  podSelector:
    matchLabels: { tollgate: agent }
  policyTypes: [Ingress, Egress]
  egress:
    - to:
        - podSelector:
            matchLabels: {{- include "tollgate.labels" . | nindent 14 }}
      ports:
        - { protocol: TCP, port: 8899 }
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}-gateway
  labels: {{- include "tollgate.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "tollgate.labels" . | nindent 6 }}
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - podSelector:
            matchLabels: { tollgate: agent }
        {{- with .Values.networkPolicy.proxyFrom }}{{ toYaml . | nindent 8 }}{{ end }}
      ports:
        - { protocol: TCP, port: 8899 }
    {{- /* A rule with an empty `from` would admit everybody. */}}
    {{- with .Values.networkPolicy.adminFrom }}
    - from: {{- toYaml . | nindent 8 }}
      ports:
        - { protocol: TCP, port: 8900 }
    {{- end }}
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
    {{- with .Values.networkPolicy.egress }}{{ toYaml . | nindent 4 }}{{ end }}
