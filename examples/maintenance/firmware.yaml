# Flash every Flex 170: one node, and the rest once holdAfterCanary is set to false.
apiVersion: gpuyard.dev/v1alpha1
kind: GPUFirmwareUpdate
metadata:
  name: flex
spec:
  pciDeviceID: "0x56c0"
  updateMethod: canary
  holdAfterCanary: true
  updaterImage: registry.example/xpu-smi:1.3
  content:
    containerImage: registry.example/flex-firmware:2.2353
    files: [{type: GFX, filename: gfx.bin}]
