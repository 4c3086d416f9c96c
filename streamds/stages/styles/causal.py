from streamds.stages.styles import CAUSAL as CAUSAL
