"""Convert a graph's learned backbone to float16 when it is loaded. Model files stay in float32."""
