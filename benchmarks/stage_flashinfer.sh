#!/usr/bin/env bash
# Cuts the wheels of FlashInfer's SM90 MoE and of its compiler down to DIR (default .flashinfer, about 54 MiB).
# The folder can be copied to a GPU host that has no network, but has Python 3.12, torch 2.11, CUDA 13, nvcc and ninja.
# The GEMMs are untouched, and the sort keeps its kernels for up to 256 experts.
set -euo pipefail
mkdir -p "${1:-.flashinfer}"
dir=$(realpath "${1:-.flashinfer}")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
site=$work/site package=$work/site/flashinfer

python3 -m pip download -q --no-deps --only-binary=:all: --python-version 3.12 --implementation cp \
  --platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64 -d "$work" \
  flashinfer-python==0.7.6.post1 nvidia-cutlass-dsl{,-libs-base,-libs-core,-libs-cu13}==4.8.0 \
  apache-tvm-ffi==0.1.11 cffi==2.1.1 pycparser==3.12

# In these patterns `*` stays within a folder, and `**` goes below it.
imported=(
  {,autotuner/,jit/,trace/,trace/templates/}'*.py' cute_dsl/{availability,utils}.py
  fused_moe/utils.py fused_moe/cute_dsl/{moe_utils.py,'sm90_*','common/*','hopper/*'}
)
compiled=(
  include/flashinfer/{'*','trtllm/**'} 'spdlog/include/**' 'cutlass/include/cute/**'
  cutlass/include/cutlass/{,arch/,detail/,epilogue/thread/,gemm/,layout/,platform/,transform/thread/}'*'
  csrc/{'*.h',moe_utils_binding.cu,'fused_moe/trtllm_backend/*routing*'} csrc/nv_internal/{'cpp/common/*','include/**'}
  csrc/nv_internal/tensorrt_llm/{common,kernels,kernels/cuteDslKernels,kernels/cutlass_kernels/include}/'*'
  csrc/nv_internal/tensorrt_llm/kernels/cutlass_kernels/moe_gemm/moe_kernels.cuh
)
for wheel in "$work"/*.whl; do
  case ${wheel##*/} in
    flashinfer*) unzip -qW "$wheel" -d "$site" "${imported[@]/#/flashinfer/}" "${compiled[@]/#/flashinfer/data/}" ;;
    *) unzip -qo "$wheel" -d "$site" ;;
  esac
done
# The compiler's profiler is not needed, and unpack.sh links a small runtime in place of the one of 44 MB.
find "$site" \( -path '*/iket/*.so' -o -name libcute_dsl_runtime.so \) -delete
# These would import the rest of FlashInfer.
truncate -s 0 "$package"/{,cute_dsl/,fused_moe/,fused_moe/cute_dsl/,jit/}__init__.py

# The sort's build downloads some headers, for the sake of two enums.
recipe=$package/jit/moe_utils.py include=$package/data/include/flashinfer/trtllm
sed -i '/# Lazy imports/,/windows_header_overlay = None/c\    windows_header_overlay = None' "$recipe"
declare_enum() {
  local folder=$include/batched_gemm/trtllmGen_bmm_export/trtllm/gen
  mkdir -p "$folder"
  printf '#pragma once\nnamespace batchedGemm::trtllm::gen { enum class %s %s; }\n' "$1" "$2" >"$folder/$1Decl.h"
}
declare_enum Dtype '{ Bfloat16, E4m3, Fp16, Fp32 }'
declare_enum SfLayout '{}'

# The sort is built together with routers that take many minutes to compile. It is given its ids, so it needs none of
# them, and it goes straight to the stage that follows a router's top-k.
routing=$package/data/csrc/fused_moe/trtllm_backend/trtllm_fused_moe_routing
policies=$include/fused_moe/RoutingCustomPolicy.cuh
sed -i 's/routingDeepSeek::run(/runPostTopKPipeline(/' "$package/data/csrc/moe_utils_binding.cu"
sed -i '/memoryUtils.cu/d; /# Routing kernels for moe_sort/,/routing_deepseek.cu/d' "$recipe"
sed -i '/^namespace routingPrecomputed/,/namespace routingPrecomputed/d' "${routing}_common.cu"
# Each of its kernels is compiled for every size, scoring policy and type. Only those that this benchmark reaches stay.
sed -i '/else if (data.mNumExperts <= NumExperts384Experts)/,/} else {/{/} else {/!d}' "${routing}_custom.cuh" "$policies"
sed -i '/TierList<Tier<128, 4>, Tier<128, 8>/,/>>;/c\using Pairs = TierList<Tier<128, 4>>;' "${routing}_custom.cuh"
sed -i '/Tier<160, 8>, /,/Tier<2048, 32>/c\Tier<256, 8>' "$policies"
sed -i '/^inline void dispatchRoutingPolicy/,/^}/{//!d}' "$policies"
sed -i '/^inline void dispatchRoutingPolicy/a\  fn(NoOpPreprocess{}, SoftmaxPostprocess{}, "");' "$policies"
sed -i '/^#define LAUNCH_ROUTING_WITH_POLICIES/,/Bfloat16) {/{/Fp32) {/,/stream);/d; s/} else if/if/}' \
  "$include/fused_moe/RoutingDevKernel.h"

# The compiler is one library and most of the size. It alone gains from the filter for machine code.
compiler=$(find "$site" -name '_cutlass_ir.cu13.*.so' -printf '%P')
tar -C "$site" -c --remove-files "$compiler" | xz -T0 --block-size=47MiB --x86 --lzma2=preset=6 >"$dir/compiler.tar.xz"
tar -C "$site" -c . | xz -T0 -2 >"$dir/site.tar.xz"

cat >"$dir/unpack.sh" <<'END'
#!/usr/bin/env bash
# Unpacks FlashInfer into DIR. `source DIR/env.sh` then makes it importable, with DIR/cache for all that it compiles.
set -euo pipefail
mkdir -p "${1:?usage: unpack.sh DIR}"
dir=$(realpath "$1")
for archive in "$(dirname "$0")"/*.tar.xz; do python3 -m tarfile --filter data -e "$archive" "$dir/site"; done

# The compiler's static runtime lacks only the two functions that report a CUDA error, so such an error traps.
cd "$dir/site/nvidia_cutlass_dsl/cu13/lib"
printf 'void CuteDSLRT_TVMFFISetRaised%sError() { __builtin_trap(); }\n' Cuda CudaLaunch >traps.c
nvcc -shared -Xcompiler -fPIC traps.c -o libcute_dsl_runtime.so \
  -Xlinker --whole-archive,libcuda_dialect_runtime_static.a,--no-whole-archive

printf 'export FLASHINFER_WORKSPACE_BASE=%q PYTHONPATH=%q:%q${PYTHONPATH:+:$PYTHONPATH}\n' \
  "$dir/cache" "$dir/site" "$dir/site/nvidia_cutlass_dsl/dsl_packages" >"$dir/env.sh"
END
echo "For FlashInfer, on the GPU host: bash ${1:-.flashinfer}/unpack.sh DIR && source DIR/env.sh"
