apiVersion: v1
kind: ConfigMap
metadata:
  name: bidray
data:
  BIDRAY_STORE: /data  # where the jobs and TensorBoard keep and find their files
  BIDRAY_CACHE: /cache
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: bidray-data
spec:
  accessModes: [ReadWriteMany]  # add storageClassName unless the default class offers this
  resources:
    requests:
      storage: 100Gi
