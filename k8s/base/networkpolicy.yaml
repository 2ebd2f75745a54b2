# Ingress only. `kubectl port-forward` is not subject to these rules.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: bidray-nodes
spec:
  podSelector:
    matchLabels: {ray.io/cluster: bidray}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {ray.io/cluster: bidray}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: bidray-jobs-api
spec:
  podSelector:
    matchLabels: {ray.io/cluster: bidray, ray.io/node-type: head}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: 8265
      from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: bidray-submitter}
        - namespaceSelector: {}  # the operator, wherever it runs, polls each job's status
          podSelector:
            matchLabels: {app.kubernetes.io/component: kuberay-operator}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: tensorboard  # it has no login, so no pod may reach it
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: tensorboard}
  policyTypes: [Ingress]
