# kubectl create secret generic tollgate-keys --from-literal=OPENAI_API_KEY=..
# kubectl apply -k config/kubernetes/sidecar
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [agent.yaml, network-policy.yaml]
configMapGenerator:
  - name: tollgate-sidecar
    files: [config.toml]
images:
  - { name: tollgate, newName: registry.example.com/tollgate, newTag: "0.2.0" }
  - { name: agent, newName: registry.example.com/agent, newTag: "1" }
