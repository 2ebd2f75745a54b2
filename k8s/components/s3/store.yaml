apiVersion: v1
kind: ConfigMap
metadata:
  name: bidray
data:
  BIDRAY_STORE: s3://your-bucket/bidray
  AWS_DEFAULT_REGION: us-east-1
  # For a store other than AWS, add its address:
  # AWS_ENDPOINT_URL: https://s3.example.com
