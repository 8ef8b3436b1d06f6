# For Sigstore's Policy Controller: in namespaces labelled policy.sigstore.dev/include=true, our image runs
# only with SLSA provenance from the release workflow. Put in your own registry and repository.
apiVersion: policy.sigstore.dev/v1beta1
kind: ClusterImagePolicy
metadata:
  name: gpuyard
spec:
  images:
    - glob: registry.example/gpuyard**
  authorities:
    - name: release
      signatureFormat: bundle
      keyless:
        url: https://fulcio.sigstore.dev
        identities:
          - issuer: https://token.actions.githubusercontent.com
            subjectRegExp: ^https://github\.com/OWNER/gpuyard/\.github/workflows/release\.yaml@refs/tags/v.+$
      ctlog:
        url: https://rekor.sigstore.dev
      attestations:
        - name: provenance
          predicateType: https://slsa.dev/provenance/v1
