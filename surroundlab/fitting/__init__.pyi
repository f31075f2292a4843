from .curves.simulation import check_design as check_design
from .curves.simulation import simulate_table as simulate_table
from .curves.table_fit import fit_table as fit_table
from .curves.winner import verdicts as verdicts
from .mixture.fit import fit_mixture as fit_mixture
from .psychometric.fit import fit_psychometric as fit_psychometric
from .weights.evidence import assess_weights as assess_weights
from .weights.fit import fit_weights as fit_weights
