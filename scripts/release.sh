#!/usr/bin/env bash
# Builds a release archive for this machine's kind of Linux, and prints its path.
set -euo pipefail

usage() {
    cat <<'USAGE'
Usage: release.sh [--cpu-only] [--out DIR]

Builds the CPU, CUDA 12 and CUDA 13 binaries, and packs them with shell completions, the manual
and the licences. CUDA12_HOME and CUDA13_HOME name the two toolkits, the first of
which must be 12.8 or later. No GPU is needed.

  --cpu-only  leave out the CUDA binaries
  --out DIR   where the archive goes (default target/dist)
USAGE
}

releases=(12 13)
project="$(cd "$(dirname "$0")/.." && pwd)"
out="$project/target/dist"
while (($#)); do
    case "$1" in
    --cpu-only) releases=() ;;
    --out)
        if (($# < 2)); then usage >&2 && exit 2; fi
        out="$2" && shift
        ;;
    -h | --help) usage && exit 0 ;;
    *) usage >&2 && exit 2 ;;
    esac
    shift
done
for release in "${releases[@]}"; do
    variable="CUDA${release}_HOME"
    if [[ "$("${!variable:-}/bin/nvcc" --version 2>/dev/null)" != *"release $release."* ]]; then
        echo "error: $variable does not name a CUDA $release toolkit; set it, or add --cpu-only" >&2
        exit 2
    fi
    if [[ "$("${!variable}/bin/nvcc" --list-gpu-code)" != *sm_120* ]]; then
        echo "error: the toolkit of $variable makes no machine code for sm_120; name one of 12.8 or later" >&2
        exit 2
    fi
done

mkdir -p "$out"
out="$(cd "$out" && pwd)"
cd "$project"
work="$(mktemp -d "$out/.release.XXXXXX")"
trap 'rm -rf "$work"' EXIT
metadata="$(cargo metadata --locked --features cuda --format-version 1)"
target="$(grep -oP '"target_directory":"\K[^"]*' <<<"$metadata")"

cargo build --release --locked --package ibb-local
name="ibb-local-$("$target/release/ibb-local" --version | cut -d' ' -f2)-$(uname -m)-linux"
if ((${#releases[@]} == 0)); then name+=-cpu; fi
root="$work/$name"
mkdir -p "$root"/{bin,completions,licences}
strip -o "$root/bin/ibb-local" "$target/release/ibb-local"

for release in "${releases[@]}"; do
    variable="CUDA${release}_HOME"
    # Each release has its own target folder, since candle does not rebuild when only the toolkit changes.
    CUDA_HOME="${!variable}" PATH="${!variable}/bin:$PATH" \
        cargo build --release --locked --package ibb-local --features cuda --target-dir "$target/cuda$release"
    strip -o "$root/bin/ibb-local-cuda$release" "$target/cuda$release/release/ibb-local"
    if [[ "$(readelf --dynamic "$root/bin/ibb-local-cuda$release")" != *"libcublas.so.$release"* ]]; then
        echo "error: the CUDA $release build does not link libcublas.so.$release; remove $target/cuda$release" >&2
        exit 1
    fi
done

"$root/bin/ibb-local" completions bash >"$root/completions/ibb-local.bash"
"$root/bin/ibb-local" completions zsh >"$root/completions/_ibb-local"
"$root/bin/ibb-local" completions fish >"$root/completions/ibb-local.fish"
# The manual and the changelog ship with the files that they link to.
cp -r --parents README.md CHANGELOG.md CONTRIBUTING.md LICENSE docs suites/starter suites/schemas \
    crates/benchmark/src/judge/*.txt kernels/stand-in/README.md "$root"
cp -r --parents scripts/gpu-check.sh scripts/gpu_check/*.py scripts/slurm "$root"

# List each third-party crate that is linked in, with the licence files that it ships.
cargo tree --locked --package ibb-local --features cuda --edges normal --prefix none --format '{p} {l}' | grep -v '^ibb-' |
    sed 's/ (proc-macro)//; s/ (\*)$//' | sort -u | while read -r crate version licence; do
    printf '\n===== %s %s: %s\n\n' "$crate" "$version" "$licence"
    folder="$(grep -oP "\"manifest_path\":\"\K[^\"]*/\Q$crate-${version#v}\E(?=/Cargo.toml)" <<<"$metadata")"
    find "$folder" -maxdepth 1 -type f \( -iname 'licen[sc]e*' -o -iname 'copying*' -o -iname 'notice*' \) -print0 |
        sort -z | xargs -0 -r cat
done >"$root/licences/third-party.txt"

tar --create --gzip --owner 0 --group 0 --sort name --directory "$work" --file "$out/$name.tar.gz" "$name"
(cd "$out" && sha256sum "$name.tar.gz" >"$name.tar.gz.sha256")
echo "$out/$name.tar.gz"
