apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../config
  - deployment.yaml
  - service.yaml
  - autoscaler.yaml
  - volume.yaml
