apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: bidray
resources:
  - rayjob.yaml
components:
  - ../../components/job
  - ../../components/image
