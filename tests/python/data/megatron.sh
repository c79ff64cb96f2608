#!/bin/bash
# Two stages of two chunks. Swapping is cheaper than recomputing, so it's on.

torchrun pretrain_gpt.py \
    --num-layers 16 \
    --pipeline-model-parallel-size 2 \
    --num-layers-per-virtual-pipeline-stage 4 \
    --noop-layers 0,15 \
    --hidden-size 4096 \
    --swap-attention \
    --swap-modules "input_layernorm,self_attention" \
    --recompute-method block \
    --recompute-num-layers 3 \
    --virtual-optimizer all 1.5 \
    --bf16  # not --fp16
