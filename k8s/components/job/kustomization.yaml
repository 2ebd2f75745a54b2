# What every RayJob shares: the cluster, time limits, and a submitter pod that passes the restricted level.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: RayJob}
    patch: |-
      apiVersion: ray.io/v1
      kind: RayJob
      metadata: {name: any}
      spec:
        clusterSelector: {ray.io/cluster: bidray}
        submissionMode: K8sJobMode
        preRunningDeadlineSeconds: 1800
        activeDeadlineSeconds: 86400
        submitterPodTemplate:
          metadata:
            labels: {app.kubernetes.io/name: bidray-submitter}
          spec:
            restartPolicy: Never
            automountServiceAccountToken: false
            securityContext:
              runAsNonRoot: true
              runAsUser: 1000
              runAsGroup: 1000
              seccompProfile: {type: RuntimeDefault}
            containers:
              - name: submitter
                image: bidray
                resources:
                  requests: {cpu: 100m, memory: 256Mi}
                  limits: {memory: 1Gi}
                securityContext:
                  allowPrivilegeEscalation: false
                  capabilities: {drop: [ALL]}
                envFrom:
                  - configMapRef: {name: bidray}  # this pod's shell expands $BIDRAY_STORE in the entrypoint
