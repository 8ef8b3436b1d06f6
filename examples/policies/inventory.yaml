# Exports the GPUs' serial numbers to four destinations. The Secrets must be in the controller's namespace.
apiVersion: gpuyard.dev/v1alpha1
kind: ClusterPolicy
metadata:
  name: default
spec:
  resourceRegistration: dra
  inventory:
    clusterName: east
    metadataFile: {enabled: true}
    exporters:
      - name: log
        type: stdout
      - name: assets
        type: http
        http:
          endpoint: https://assets.example.com/gpus
          token: {name: http-credentials, key: token}
      - name: warehouse
        type: postgres
        postgres:
          database: gpuid
          table: serials
          credentials: {name: db-credentials}
      - name: lake
        type: s3
        s3:
          bucket: gpu-serials
          credentials: {name: s3-credentials}
