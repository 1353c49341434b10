// Grafana's own types, joined into one for a dashboard's JSON. Its schema leaves each panel's options and queries open.
import type { Dataquery } from "@grafana/grafana-foundation-sdk/prometheus";
import type { Dashboard, FieldConfig, Panel, RowPanel } from "@grafana/schema";
import type * as stat from "@grafana/schema/dist/esm/raw/composable/stat/panelcfg/x/StatPanelCfg_types.gen";
import type * as timeseries from "@grafana/schema/dist/esm/raw/composable/timeseries/panelcfg/x/TimeSeriesPanelCfg_types.gen";

/** JSON has text where the types have enums. */
type Plain<T> = T extends string ? `${T}` : T extends object ? { [Key in keyof T]: Plain<T[Key]> } : T;

/** Grafana fills in the options that are left out. */
type PanelOf<Type, Options, Custom> = Omit<Panel, "type" | "options" | "targets" | "fieldConfig"> & {
  type: Type;
  options: Partial<Options>;
  targets: Omit<Dataquery, "_implementsDataqueryVariant">[];
  fieldConfig: { defaults: Omit<FieldConfig, "custom"> & { custom?: Custom }; overrides: [] };
};

type Panels =
  RowPanel | PanelOf<"stat", stat.Options, never> | PanelOf<"timeseries", timeseries.Options, timeseries.FieldConfig>;

export type DashboardJson = Plain<Omit<Dashboard, "panels"> & { panels: Panels[] }>;
