-- Defines `ledger` and `final` over the ledgers in this directory. Run it here: duckdb -init views.sql
-- From another directory, first run: SET VARIABLE ledger_directory = 'work/ledgers';

-- Every row of every ledger. A truncated line is read as a row of nulls, which has no `run`.
-- It is a table, for speed and for its `rowid`, so run this file again to see newer rows.
CREATE OR REPLACE TEMPORARY TABLE ledger AS
FROM read_json(
    coalesce(getvariable('ledger_directory'), '.') || '/[!.]*.jsonl',
    format = 'newline_delimited', ignore_errors = true, hive_partitioning = false,
    columns = {
        $column_types
    }
)
WHERE run IS NOT NULL;

-- The latest scores of each finished run on each data set, with the run's status and cost.
CREATE OR REPLACE TEMPORARY VIEW final AS
WITH runs AS (
    SELECT run, setup, seed, max(step) FILTER (kind = 'end') AS step,
           -- The trained loop count. The config has it for a run that had nothing to evaluate on.
           coalesce(
               arg_max(loops, step) FILTER (kind = 'eval'),
               any_value(list_max((config ->> '$$.shape.vision.layout.phases[*][1]')::BIGINT[]))
           ) AS loops,
           any_value((config ->> 'keeps_rotation')::BOOLEAN) AS keeps_rotation,
           any_value(COLUMNS([$run_columns])) FILTER (kind <> 'eval')
    FROM ledger WHERE kind IN ('start', 'eval', 'end') GROUP BY run, setup, seed
)
SELECT scores.* REPLACE (
    coalesce(scores.keeps_rotation, runs.keeps_rotation) AS keeps_rotation,
    $replaced_columns
)
FROM ledger scores JOIN runs USING (run, setup, seed, step)
WHERE runs.status = 'finished'
  -- `eval --loops` scores another model than the trained one. A text-only run does not take that option.
  AND (scores.kind = 'eval' OR scores.kind = 'eval_only' AND (scores.loops = runs.loops OR scores.student = 'frozen'))
  AND scores.schedule_changed IS NOT TRUE
QUALIFY scores.rowid = max(scores.rowid) OVER (PARTITION BY run, setup, seed, scores.dataset)
ORDER BY run, scores.dataset;
