# This base gives the CRDs to deploy/, because Kustomize reads no file outside a base.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - crds/clusterpolicies.yaml
  - crds/gpuclasses.yaml
  - crds/gpucordons.yaml
  - crds/gpudrivers.yaml
  - crds/gpufirmwareupdates.yaml
  - crds/gpuhealthrecords.yaml
  - crds/gpupartitionlayouts.yaml
  - crds/gpurecoveryplans.yaml
  - crds/gpuremediations.yaml
  - crds/physicalgpus.yaml
