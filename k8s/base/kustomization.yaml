apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: bidray
resources:
  - namespace.yaml
  - storage.yaml
  - raycluster.yaml
  - tensorboard.yaml
  - networkpolicy.yaml
components:
  - ../components/image
