# Gives Kubernetes the same files that Compose mounts.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
configMapGenerator:
  - name: model-server
    files:
      - models.config
      - batching.config
