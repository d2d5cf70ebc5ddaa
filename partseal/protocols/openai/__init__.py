"""OpenAI's API, which vLLM, Ollama, llama.cpp and Azure speak too."""
