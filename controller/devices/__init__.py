"""Pure models of DeviceClasses and of the devices in ResourceSlices, which several reconcilers share."""
