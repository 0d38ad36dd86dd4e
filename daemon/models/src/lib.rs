//! GGUF files, plugins, the model folder and downloads.
