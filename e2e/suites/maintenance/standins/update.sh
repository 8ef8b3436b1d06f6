xpu-smi updatefw -y -d "$1" -t "$2" -f "$3"
