"""acados and fatrop, each compiled to C and called in its fastest way from Python."""

import contextlib
import io
import subprocess
import warnings
from pathlib import Path

import casadi as ca
import numpy as np

FLAGS = "-O3 -march=native"
TOLERANCE = 1e-4
NO_BOUND = 1e9  # acados takes no infinity.
ACADOS_TUNINGS = {"DAQP": "FULL_CONDENSING_DAQP", "HPIPM": "PARTIAL_CONDENSING_HPIPM"}


def _least_squares(cost, variables):
    """(V, y) such that the cost is ½ |V variables − y|² and a constant."""
    hessian, gradient = ca.hessian(cost, variables)
    matrix = ca.evalf(hessian).full()
    slope = ca.evalf(ca.substitute(gradient, variables, ca.SX.zeros(variables.shape))).full().ravel()
    units = np.sqrt(np.where(matrix.diagonal() > 0, matrix.diagonal(), 1.0))
    sizes, directions = np.linalg.eigh(matrix / np.outer(units, units))
    kept = sizes > 1e-12
    factor = np.sqrt(sizes[kept])[:, None] * directions[:, kept].T * units
    return factor, -np.linalg.lstsq(factor.T, slope, rcond=None)[0]


class Acados:
    """Converged SQP, with discrete dynamics, linear least squares and Gauss–Newton."""

    def __init__(self, stacked, qp_solver, folder, x0):
        from acados_template import AcadosOcp, AcadosOcpSolver

        self.stacked = stacked
        problem = stacked.problem
        nx = stacked.x.numel()
        ocp = AcadosOcp()
        ocp.model.name = Path(folder).name
        ocp.model.x = stacked.x
        ocp.model.u = stacked.u
        ocp.model.p = stacked.p
        ocp.model.disc_dyn_expr = stacked.following
        ocp.parameter_values = stacked.parameters[0]

        cost = ocp.cost
        cost.cost_type = cost.cost_type_e = "LINEAR_LS"
        factor, cost.yref = _least_squares(stacked.stage_cost, ca.vertcat(stacked.x, stacked.u))
        cost.Vx = factor[:, :nx]
        cost.Vu = factor[:, nx:]
        cost.W = np.eye(len(factor))
        cost.Vx_e, cost.yref_e = _least_squares(stacked.terminal_cost, stacked.x)
        cost.W_e = np.eye(len(cost.yref_e))

        limits = ocp.constraints
        first = stacked.first_state(x0, problem.initial_input)
        limits.x0 = first
        limits.idxbu = np.arange(problem.model.nu)
        limits.lbu = np.array(problem.input_lower)
        limits.ubu = np.array(problem.input_upper)
        lower, upper, others = stacked.state_bounds()
        bounded = np.flatnonzero(np.isfinite(lower) | np.isfinite(upper))
        limits.idxbx = limits.idxbx_e = bounded
        limits.lbx = limits.lbx_e = np.maximum(lower[bounded], -NO_BOUND)
        limits.ubx = limits.ubx_e = np.minimum(upper[bounded], NO_BOUND)
        if others.numel():
            ocp.model.con_h_expr = ocp.model.con_h_expr_e = others
            limits.lh = limits.lh_e = np.full(others.numel(), -NO_BOUND)
            limits.uh = limits.uh_e = np.zeros(others.numel())

        options = ocp.solver_options
        options.N_horizon = stacked.horizon
        options.tf = float(stacked.horizon)  # It weights each stage's cost by its length.
        options.integrator_type = "DISCRETE"
        options.nlp_solver_type = "SQP"
        options.hessian_approx = "GAUSS_NEWTON"
        options.qp_solver = qp_solver
        options.qp_solver_warm_start = 1
        options.tol = TOLERANCE
        ocp.code_gen_options.ext_fun_compile_flags = FLAGS
        warnings.filterwarnings("ignore", "CasADi version")
        ocp.code_export_directory = str(folder)
        with contextlib.redirect_stdout(io.StringIO()):
            self.solver = AcadosOcpSolver(ocp, json_file=str(Path(folder) / "ocp.json"), verbose=False)
        for step, values in enumerate(stacked.parameters):
            self.solver.set(step, "p", values)

    def start_from(self, states, inputs):
        self.solver.reset()
        self.solver.set_flat("x", states.ravel())
        self.solver.set_flat("u", inputs.ravel())

    def step(self, first_state):
        return self.solver.solve_for_x0(
            first_state, fail_on_nonzero_status=False, print_stats_on_failure=False
        )

    def has_solved(self):
        return self.solver.status == 0


class Fatrop:
    """The whole solver generated as C, and started from its last solution."""

    def __init__(self, stacked, folder):
        problem = stacked.problem
        horizon = stacked.horizon
        nx = stacked.x.numel()
        self.nx = nx
        self.nu = problem.model.nu
        lower, upper, others = stacked.state_bounds()
        stage = ca.Function(
            "stage", [stacked.x, stacked.u, stacked.p], [stacked.following, stacked.stage_cost]
        )
        arrival = ca.Function("arrival", [stacked.x, stacked.p], [others, stacked.terminal_cost])
        states = [ca.MX.sym("x", nx) for _ in range(horizon + 1)]
        inputs = [ca.MX.sym("u", self.nu) for _ in range(horizon)]
        first = ca.MX.sym("first", nx)

        variables = []
        rows = []
        is_equality = []
        cost = arrival(states[-1], stacked.parameters[-1])[1]
        for step, x in enumerate(states):
            variables.append(x)
            if step < horizon:
                following, stage_cost = stage(x, inputs[step], stacked.parameters[step])
                cost += stage_cost
                variables.append(inputs[step])
                rows.append(states[step + 1] - following)
                is_equality += [True] * nx
            rows.append(arrival(x, stacked.parameters[step - 1])[0] if step else x - first)
            is_equality += [not step] * rows[-1].numel()
        program = {"x": ca.vertcat(*variables), "p": first, "f": cost, "g": ca.vertcat(*rows)}
        settings = {"print_level": 0, "mu_init": 1e-3, "tol": TOLERANCE}
        options = {
            "structure_detection": "auto",
            "equality": is_equality,
            "print_time": False,
            "fatrop": settings,
        }
        solver = ca.nlpsol("solver", "fatrop", program, options)

        ends = [
            np.concatenate([np.full(nx, free), *[np.r_[on_input, on_state]] * horizon])
            for free, on_input, on_state in (
                (-np.inf, problem.input_lower, lower),
                (np.inf, problem.input_upper, upper),
            )
        ]
        guess = ca.MX.sym("guess", program["x"].numel())
        found = solver(
            x0=guess, p=first, lbx=ends[0], ubx=ends[1], lbg=np.where(is_equality, 0, -np.inf), ubg=0
        )
        self.buffer, self.evaluate = _compiled(
            ca.Function("step", [first, guess], [found["x"]]), folder
        ).buffer()
        self.first = np.empty(nx)
        self.guess = np.empty(guess.numel())
        self.solution = np.empty(guess.numel())
        self.buffer.set_arg(0, self.first.data)
        self.buffer.set_arg(1, self.guess.data)
        self.buffer.set_res(0, self.solution.data)

    def start_from(self, states, inputs):
        self.solution[:] = np.r_[np.hstack([states[:-1], inputs]).ravel(), states[-1]]

    def step(self, first_state):
        self.first[:] = first_state
        self.guess[:] = self.solution
        self.evaluate()
        return self.solution[self.nx : self.nx + self.nu].copy()

    def has_solved(self):
        return self.buffer.ret() == 0


def _compiled(function, folder):
    Path(folder).mkdir(exist_ok=True)
    generator = ca.CodeGenerator("step.c")
    generator.add(function)
    source = generator.generate(f"{folder}/")
    library = str(Path(folder) / "step.so")
    casadi = Path(ca.__file__).parent
    linked = [
        f"-I{casadi}/include",
        f"-L{casadi}",
        f"-Wl,--disable-new-dtags,-rpath,{casadi}",
        "-lfatrop",
        "-lblasfeo",
        "-lm",
    ]
    subprocess.run(["gcc", *FLAGS.split(), "-shared", "-fPIC", source, "-o", library, *linked], check=True)
    return ca.external("step", library)
