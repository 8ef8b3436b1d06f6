# `gpuyard inventory collect`, under gpuid's names. Build on one of the overlays beside this folder.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: gpuid
resources: [account.yaml, deployment.yaml]
configMapGenerator:
  - name: gpuid
    literals:
      - NAMESPACE=gpu-operator
      - LABEL_SELECTOR=app=nvidia-device-plugin-daemonset
      - CONTAINER=nvidia-device-plugin
      - LEADER_ELECTION=true
