apiVersion: apps/v1
kind: Deployment
metadata:
  name: tensorboard
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: tensorboard}
  template:
    metadata:
      labels: {app.kubernetes.io/name: tensorboard}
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
        - name: tensorboard
          image: bidray
          command: [tensorboard, "--logdir=$(BIDRAY_STORE)/runs", --host=0.0.0.0, --port=6006, --load_fast=false]
          ports:
            - {name: http, containerPort: 6006}
          readinessProbe:
            httpGet: {path: /data/environment, port: http}
          resources:
            requests: {cpu: 250m, memory: 1Gi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          envFrom:
            - configMapRef: {name: bidray}
          volumeMounts:
            - {name: data, mountPath: /data, readOnly: true}
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: bidray-data}
---
apiVersion: v1
kind: Service
metadata:
  name: tensorboard
spec:
  selector: {app.kubernetes.io/name: tensorboard}
  ports:
    - {name: http, port: 6006, targetPort: http}
