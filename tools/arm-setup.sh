#!/usr/bin/env bash
# Unpack QEMU, llvm-mca and an aarch64 Python with pillarkit's dependencies into build/arm. Needs Debian 12's apt, but
# not root, and installs nothing on the system. Afterwards build/arm/python runs as a Cortex-A55.
set -euo pipefail
project=$(cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-python3}
mkdir -p "$project/build/arm"
cd "$project/build/arm"
here=$PWD

# Debian 12's own QEMU does not know the A55.
mkdir -p apt/lists/partial apt/sources
touch apt/status
apt=(apt-get -qq -o "Dir::State::Lists=$here/apt/lists" -o "Dir::State::status=$here/apt/status" -o Debug::NoLocking=1
     -o APT::Sandbox::User="$(id -un)")
mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' 'Release: bookworm' | sed -n 1p)
: "${mirror:?this needs the package sources of Debian 12}"
printf 'deb [arch=amd64,arm64] %s %s main\n' "$mirror" bookworm "$mirror" bookworm-backports > apt/sources.list
apt+=(-o "Dir::Etc::SourceList=$here/apt/sources.list" -o "Dir::Etc::SourceParts=$here/apt/sources")
"${apt[@]}" -o "Dir::Cache=$here/apt" update

unpack() {  # architecture, then packages
    local cache=$here/apt/$1 root=$1
    mkdir -p "$cache/archives/partial"
    "${apt[@]}" -o "Dir::Cache=$cache" -o "APT::Architecture=$1" -o "APT::Architectures=$1" \
        install --yes --download-only --no-install-recommends "${@:2}"
    for package in "$cache"/archives/*.deb; do dpkg-deb -x "$package" "$root"; done
}
unpack amd64 qemu-user/bookworm-backports llvm-19
unpack arm64 python3.11 libstdc++6 libgomp1

"$python" -c 'import sys, tomllib; print(*tomllib.load(sys.stdin.buffer)["project"]["dependencies"], sep="\n")' \
    < "$project/pyproject.toml" > requirements.txt
"$python" -m pip install --quiet --upgrade --target site --only-binary :all: --python-version 3.11 \
    --platform manylinux_2_28_aarch64 --platform manylinux_2_27_aarch64 --platform manylinux2014_aarch64 \
    --requirement requirements.txt onnxruntime pytest hypothesis shapely

cat > llvm-mca <<END
#!/bin/sh
LD_LIBRARY_PATH="$here/amd64/usr/lib/x86_64-linux-gnu" exec "$here/amd64/usr/lib/llvm-19/bin/llvm-mca" "\$@"
END
cat > python <<END
#!/bin/sh
unset OPENBLAS_CORETYPE  # would name an x86 core
export PYTHONPATH="$project/src:$here/site" NUMBA_CACHE_DIR="\${NUMBA_CACHE_DIR:-$here/cache}"
export NUMBA_CPU_NAME=cortex-a55 NUMBA_CPU_FEATURES=+neon,+dotprod  # as in tools/cross.py
exec "$here/amd64/usr/bin/qemu-aarch64" -cpu cortex-a55 -L "$here/arm64" "$here/arm64/usr/bin/python3.11" "\$@"
END
chmod +x llvm-mca python
