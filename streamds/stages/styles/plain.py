from streamds.stages.styles import PLAIN as PLAIN
