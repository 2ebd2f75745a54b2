# The one place that names the image, for the cluster, TensorBoard and the jobs.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
images:
  - name: bidray
    newName: registry.example.com/bidray
    newTag: 0.1.0
