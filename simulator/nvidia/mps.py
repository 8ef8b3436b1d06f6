"""A stand-in for `nvidia-cuda-mps-control`, which refuses the same things as quietly as the real one.

The real programs of drivers 535 and 550 have no multi-user mode, and given a memory limit for a UUID they
remove the first device's limit instead. NVIDIA's DRA driver relies on both features, so the stand-in has them
in every later version.
"""

_LAST_LIMITED_BRANCH = 550

# No daemon runs. The file `control` stands for its socket, and lists the settings that were accepted.
# The script runs no other program, as an image may have none.
_SCRIPT = """#!/bin/sh
recent={recent}
control=$CUDA_MPS_PIPE_DIRECTORY/control
start() {{
    [ ! -s "$control" ] || {{ echo An instance of this daemon is already running; exit 1; }}
    echo "devices $CUDA_VISIBLE_DEVICES $1" >"$control"
    exit
}}
recall() {{
    while IFS= read -r line; do
        case $line in "$1 "*) value=${{line##* }} ;; esac
    done <"$control"
}}
is_device() {{
    case $1 in [0-9] | [12][0-9]) return 0 ;; esac
    $recent && case ,$CUDA_VISIBLE_DEVICES, in *,"$1",*) ;; *) false ;; esac
}}
case "$*" in
    -d) start ;;
    "-d -M" | "-d -multiuser-server") $recent && start "$2" ;;
esac
[ -s "$control" ] || {{ echo Cannot find MPS control daemon process >&2; exit 1; }}
read -r command first second
case $command in
    quit) : >"$control" ;;
    [gs]et_default_active_thread_percentage)
        case $first in [1-9] | [1-9][0-9] | 100) echo "$command $first" >>"$control" ;; esac
        value=100
        recall set_default_active_thread_percentage
        echo "$value.0" ;;
    set_default_device_pinned_mem_limit)
        is_device "$first" || first=0 second=
        echo "$command $first $second" >>"$control" ;;
    get_default_device_pinned_mem_limit)
        value=
        recall "set_default_device_pinned_mem_limit $first"
        mib=${{value%M}}
        [ "${{mib:-0}}" -lt 1024 ] || value=$((mib / 1024))G
        [ -z "$value" ] || echo "$value" ;;
    ?*) echo "Unknown command \\"$command\\"" ;;
esac
exit 0
"""


def control(driver_version: str) -> str:
    """Return the script that stands in for this version's program."""
    branch = driver_version.partition(".")[0]
    is_limited = branch.isdecimal() and int(branch) <= _LAST_LIMITED_BRANCH
    return _SCRIPT.format(recent="false" if is_limited else "true")
