apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: bidray-sweep
spec:
  # With --resume, creating this job again continues where it stopped.
  entrypoint: >-
    bidray sweep gave-value-loss --trials 24 --data $BIDRAY_STORE/datasets/sparse
    --out $BIDRAY_STORE/runs/gave-value-loss --resume
