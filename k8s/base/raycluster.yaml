apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: bidray
spec:
  rayVersion: 2.61.0  # the image's
  authOptions:
    mode: token  # the operator keeps it in the Secret `bidray`, under `auth_token`
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2
    idleTimeoutSeconds: 120
    securityContext:
      allowPrivilegeEscalation: false
      capabilities: {drop: [ALL]}
  headGroupSpec:
    rayStartParams:
      num-cpus: "0"  # the head runs each job's driver, and no actors
    template:
      spec:
        securityContext:
          runAsNonRoot: true
          runAsUser: 1000
          runAsGroup: 1000
          fsGroup: 1000
          fsGroupChangePolicy: OnRootMismatch
          seccompProfile: {type: RuntimeDefault}
        containers:
          - name: ray
            image: bidray
            resources:
              requests: {cpu: "2", memory: 8Gi}
              limits: {cpu: "2", memory: 8Gi}
            securityContext:
              allowPrivilegeEscalation: false
              capabilities: {drop: [ALL]}
            envFrom:
              - configMapRef: {name: bidray}
            volumeMounts:
              - {name: data, mountPath: /data}
              - {name: cache, mountPath: /cache}
        volumes:
          - name: data
            persistentVolumeClaim: {claimName: bidray-data}
          - name: cache
            emptyDir: {}
  workerGroupSpecs:
    - groupName: cpu
      replicas: 1
      minReplicas: 0
      maxReplicas: 16
      rayStartParams: {}
      template:
        spec:
          automountServiceAccountToken: false
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000
            runAsGroup: 1000
            fsGroup: 1000
            fsGroupChangePolicy: OnRootMismatch
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: ray
              image: bidray
              resources:
                requests: {cpu: "4", memory: 12Gi}
                limits: {cpu: "4", memory: 12Gi}
              securityContext:
                allowPrivilegeEscalation: false
                capabilities: {drop: [ALL]}
              envFrom:
                - configMapRef: {name: bidray}
              volumeMounts:
                - {name: data, mountPath: /data}
                - {name: cache, mountPath: /cache}
          volumes:
            - name: data
              persistentVolumeClaim: {claimName: bidray-data}
            - name: cache
              emptyDir: {}
