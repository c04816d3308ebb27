"""convert: any checkpoint as one .pt or .safetensors file."""
