apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: bidray-simulate
spec:
  # With --resume, creating this job again continues where it stopped.
  entrypoint: >-
    bidray simulate --market sparse --days 500 --seed 0 --workers 16
    --out $BIDRAY_STORE/datasets/sparse --resume
