apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: bidray-train
spec:
  # With --resume, creating this job again continues where it stopped.
  entrypoint: >-
    bidray train gave --data $BIDRAY_STORE/datasets/sparse
    --out $BIDRAY_STORE/runs/gave --resume
