# kubectl create secret generic tollgate-keys --from-literal=OPENAI_API_KEY=.. \
#   --from-literal=DATABASE_URL=postgres://.. --from-literal=TOLLGATE_STORE_KEY="$(openssl rand -hex 32)"
# kubectl create secret tls tollgate-tls --cert tls.crt --key tls.key
# kubectl apply -k config/kubernetes/gateway
#
# agent.yaml is applied on its own, once for each run.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [gateway.yaml, network-policy.yaml]
configMapGenerator:
  - name: tollgate-gateway
    files: [config.toml]
images:
  - { name: tollgate, newName: registry.example.com/tollgate, newTag: "0.1.0" }
