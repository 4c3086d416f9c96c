from streamds.stages.styles import Completions as Completions
