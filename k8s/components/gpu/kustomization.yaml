# A GPU group that scales from zero. It is the CPU group, whatever its storage, with these changes.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: RayCluster}
    patch: |-
      - {op: copy, from: /spec/workerGroupSpecs/0, path: /spec/workerGroupSpecs/1}
      - {op: replace, path: /spec/workerGroupSpecs/1/groupName, value: gpu}
      - {op: replace, path: /spec/workerGroupSpecs/1/replicas, value: 0}
      - {op: replace, path: /spec/workerGroupSpecs/1/minReplicas, value: 0}
      - {op: replace, path: /spec/workerGroupSpecs/1/maxReplicas, value: 4}
      - op: replace
        path: /spec/workerGroupSpecs/1/template/spec/containers/0/resources
        value:
          requests: {cpu: "4", memory: 16Gi}
          limits: {cpu: "4", memory: 16Gi, nvidia.com/gpu: 1}
      - op: add
        path: /spec/workerGroupSpecs/1/template/spec/tolerations
        value:
          - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
