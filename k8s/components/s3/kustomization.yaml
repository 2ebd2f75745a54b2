# A bucket in place of the shared volume. Its keys come from the Secret `bidray-s3`, which you create.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - path: store.yaml
  - patch: |-
      $patch: delete
      apiVersion: v1
      kind: PersistentVolumeClaim
      metadata: {name: bidray-data}
  - target: {kind: RayCluster}
    patch: |-
      - {op: remove, path: /spec/headGroupSpec/template/spec/containers/0/volumeMounts/0}
      - {op: add, path: /spec/headGroupSpec/template/spec/containers/0/envFrom/-, value: {secretRef: {name: bidray-s3}}}
      - op: replace
        path: /spec/headGroupSpec/template/spec/volumes
        value:
          - name: cache
            ephemeral:
              volumeClaimTemplate:
                spec:
                  accessModes: [ReadWriteOnce]
                  resources: {requests: {storage: 50Gi}}
      - {op: remove, path: /spec/workerGroupSpecs/0/template/spec/containers/0/volumeMounts/0}
      - {op: add, path: /spec/workerGroupSpecs/0/template/spec/containers/0/envFrom/-, value: {secretRef: {name: bidray-s3}}}
      - op: replace
        path: /spec/workerGroupSpecs/0/template/spec/volumes
        value:
          - name: cache
            ephemeral:
              volumeClaimTemplate:
                spec:
                  accessModes: [ReadWriteOnce]
                  resources: {requests: {storage: 50Gi}}
  - target: {kind: Deployment, name: tensorboard}
    patch: |-
      - {op: remove, path: /spec/template/spec/containers/0/volumeMounts}
      - {op: add, path: /spec/template/spec/containers/0/envFrom/-, value: {secretRef: {name: bidray-s3}}}
      - {op: remove, path: /spec/template/spec/volumes}
