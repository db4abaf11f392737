"""Text by which a log, or a few lines of one, is known to be llama.cpp's. vLLM's speaks of GGUF and ggml too."""

LOG_SIGNS = (
    *(f" {level} {part} " for level in "EWI" for part in ("srv", "slot", "cmn")),
    *("srv  ", "slot update_slots", "main: server is listening", "main: exiting due to", "srv load_model"),
    *("llama_model_load", "llama_init_from_", "llama_new_context", "llama_context:", "llama_kv_cache", "load_tensors:"),
    *("common_init_", "common_chat_", "common_download_", "gguf_init_from_", "clip_init:", "mtmd_init_"),
    *("ggml_cuda_", "ggml_backend_", "ggml_gallocr_", "ggml_vulkan:", "ggml_abort", "ggml-cuda.cu", "GGML_ASSERT"),
    *("libggml", "libllama", "libmtmd", "llama-server: ", "/llama-server", "no usable GPU found"),
    *("error: invalid argument: ", "error: unknown argument: ", 'error while handling argument "'),
    *('error while handling environment variable "', "the supplied chat template is not supported"),
    *("failed to download model from", "exceeds the available context size", "increase the physical batch size"),
    *("llama_decode:", "Failed to initialize samplers"),
)
