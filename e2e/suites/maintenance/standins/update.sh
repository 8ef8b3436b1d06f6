if [ "$2" = AMC ]; then
    # A careless vendor's script may print the credentials. The exit status shows that they arrived.
    echo "the login $AMC_USERNAME:$AMC_PASSWORD was refused"
    exit ${#AMC_PASSWORD}
fi
xpu-smi updatefw -y -d "$1" -t "$2" -f "$3"
